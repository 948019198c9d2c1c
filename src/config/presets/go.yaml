# Go modules from a module proxy, and their checksums
allow:
  - name: versions
    request: GET /**/@v/*
  - name: latest
    request: GET /**/@latest
  - name: proxied-checksums
    request: GET /**/sumdb/**
  - name: checksums
    request: GET /{latest,lookup,tile}/**
