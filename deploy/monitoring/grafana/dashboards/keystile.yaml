apiVersion: 1
providers:
  - name: keystile
    type: file
    options: { path: /etc/grafana/dashboards }
