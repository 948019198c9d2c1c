# GitHub's hosts for raw files, source archives, release assets and LFS objects
hosts:
  - raw.githubusercontent.com
  - codeload.github.com
  - objects.githubusercontent.com
  - release-assets.githubusercontent.com
  - github-cloud.githubusercontent.com
  - media.githubusercontent.com
allow:
  # A private download is signed in its query. A placeholder in a header would turn it into a 404.
  - name: download
    request: GET /**
    auth: none
