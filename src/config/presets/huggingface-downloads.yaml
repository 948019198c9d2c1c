# Hugging Face's storage hosts, which hold the large files and never get the account's token
hosts:
  - cdn-lfs.hf.co
  - cdn-lfs-us-1.hf.co
  - cdn-lfs-eu-1.hf.co
  - "**.cdn.hf.co"
  - "*.xethub.hf.co"
  - "*.xethub-eu.hf.co"
allow:
  # These take the read token for one repository that the Hub gives the downloader. The rule comes
  # first, since the first match decides what is attached.
  - name: chunks
    request: GET /{reconstructions,v1/reconstructions,v2/reconstructions,v1/xorbs,v2/xorbs}/**
    auth: keep
  # All else is signed in its query.
  - name: download
    request: GET /**
    auth: none
