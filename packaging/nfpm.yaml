# Read by packaging/build, which sets the variables.
name: monitord
version: ${VERSION}
version_schema: none
release: "1"
arch: ${GOARCH}
platform: linux
section: admin
maintainer: The monitord project
description: |
  Finds the slow rank of a training job
  Tails profiler output and training logs, names the rank that slows a job down,
  and pushes alerts and metrics to InfluxDB.

# Modes are stated, so that they do not depend on the checkout's umask.
contents:
  - {src: "${BINARY}", dst: /usr/bin/monitord, expand: true, file_info: {mode: 0755}}
  - {src: packaging/monitord.toml, dst: /etc/monitord/monitord.toml, type: config|noreplace, file_info: {mode: 0644}}
  - {src: packaging/hub.toml, dst: /etc/monitord/hub.toml, type: config|noreplace, file_info: {mode: 0644}}
  - {src: packaging/environment, dst: /etc/monitord/environment, type: config|noreplace, file_info: {mode: 0600}}
  - {src: systemd/*.service, dst: /usr/lib/systemd/system/, file_info: {mode: 0644}}
  - {src: systemd/kernel-log.conf, dst: /usr/share/monitord/systemd/kernel-log.conf, file_info: {mode: 0644}}
  - {src: packaging/drain-slurm-node, dst: /usr/share/monitord/drain-slurm-node, file_info: {mode: 0755}}
  - {src: systemd/monitord.sysusers, dst: /usr/lib/sysusers.d/monitord.conf, file_info: {mode: 0644}}
  - {src: grafana/dashboards/, dst: /usr/share/monitord/grafana/dashboards/, file_info: {mode: 0644}}
  - {src: grafana/provisioning/alerting/, dst: /usr/share/monitord/grafana/provisioning/alerting/, file_info: {mode: 0644}}
  - {src: grafana/provisioning/dashboards/, dst: /usr/share/monitord/grafana/provisioning/dashboards/, file_info: {mode: 0644}}
  - {src: grafana/provisioning/datasources/, dst: /usr/share/monitord/grafana/provisioning/datasources/, file_info: {mode: 0644}}
  - {src: README.md, dst: /usr/share/doc/monitord/README.md, file_info: {mode: 0644}}
  - {src: docs/runbook/*.md, dst: /usr/share/doc/monitord/docs/runbook/, file_info: {mode: 0644}}
  - {src: docs/*.md, dst: /usr/share/doc/monitord/docs/, file_info: {mode: 0644}}

scripts:
  postinstall: packaging/scripts/postinstall
  preremove: packaging/scripts/preremove
  postremove: packaging/scripts/postremove
