# Debian and Ubuntu packages for apt
allow:
  - name: indexes
    request: GET /**/dists/**
  - name: packages
    request: GET /**/pool/**
