# opa run --server --addr 127.0.0.1:8181 jobs.rego
# The decider's URL is then http://127.0.0.1:8181/v1/data/keystile/jobs
package keystile.jobs

default allow := false

allow if input.body.replicas <= 3

reason := "a job may have at most 3 replicas" if not allow
