apiVersion: 1
providers:
  - name: monitord
    folder: monitord
    type: file
    options:
      path: /usr/share/monitord/grafana/dashboards
