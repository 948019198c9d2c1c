# kubectl create secret generic keystile-secrets --from-file=anthropic=PATH
# kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [job.yaml]

# Set these to images that your cluster can pull.
images:
  - { name: keystile, newName: localhost/keystile, newTag: dev }
  - { name: agent, newName: localhost/agent, newTag: dev }

configMapGenerator:
  - { name: keystile-policy, files: [keystile.yaml] }
  - { name: agent-env, envs: [agent.env] }
