# Amazon S3 and stores like it: list and download (give hosts, and inject with the region)
placeholder:
  - { env: AWS_ACCESS_KEY_ID, value: KEYSTILEPLACEHOLDER0 }
  - { env: AWS_SECRET_ACCESS_KEY }
allow:
  - name: read
    request: GET /**
# Once writes are allowed, each of these would reach past the path that a rule names.
deny:
  - name: no-copies
    request: ANY /**
    headers: { x-amz-copy-source: "*" }
    message: A copy can read from any bucket. Download the object and upload it instead.
  - name: no-renames
    request: ANY /**
    headers: { x-amz-rename-source: "*" }
    message: A rename can remove any key. Upload the object under its new name instead.
  - name: no-unpacking
    request: ANY /**
    headers: { x-amz-meta-snowball-auto-extract: "*" }
    message: An archive can write to any key. Upload its files one by one instead.
  - name: no-canned-acls
    request: ANY /**
    headers: { x-amz-acl: "*" }
    unless: { headers: { x-amz-acl: "{private,bucket-owner-full-control}" } }
    message: Sandboxes may not change who has access.
  - name: no-read-grants
    request: ANY /**
    headers: { x-amz-grant-read: "*" }
    message: Sandboxes may not change who has access.
  - name: no-write-grants
    request: ANY /**
    headers: { x-amz-grant-write: "*" }
    message: Sandboxes may not change who has access.
  - name: no-read-acl-grants
    request: ANY /**
    headers: { x-amz-grant-read-acp: "*" }
    message: Sandboxes may not change who has access.
  - name: no-write-acl-grants
    request: ANY /**
    headers: { x-amz-grant-write-acp: "*" }
    message: Sandboxes may not change who has access.
  - name: no-full-grants
    request: ANY /**
    headers: { x-amz-grant-full-control: "*" }
    message: Sandboxes may not change who has access.
  - name: no-acl-changes
    request: PUT /**
    query: { acl: "*" }
    message: Sandboxes may not change who has access.
  - name: no-policy-changes
    request: PUT|DELETE /**
    query: { policy: "*" }
    message: Sandboxes may not change who has access.
  # On a bucket's own host this covers every setting: replication, notifications and the rest.
  - name: no-bucket-changes
    request: PUT|DELETE /
    message: Sandboxes may not create or delete a bucket, or change its settings.
  - name: no-minio-administration
    request: ANY /minio/{admin,kms}/**
    message: MinIO's own API hands out credentials, which must stay outside the sandbox.
  - name: no-sessions
    request: ANY /**
    query: { session: "*" }
    message: This endpoint hands out credentials, which must stay outside the sandbox.
