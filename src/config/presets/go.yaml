# Go modules from a module proxy, and their checksums
# GitLab's registries also take a token in the query.
strip: { query: [private_token, job_token, access_token] }
allow:
  - name: versions
    request: GET /**/@v/*
  - name: latest
    request: GET /**/@latest
  - name: proxied-checksums
    request: GET /**/sumdb/**
  - name: checksums
    request: GET /{latest,lookup,tile}/**
