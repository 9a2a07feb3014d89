version: "2"

run:
  tests: true
  allow-parallel-runners: true

linters:
  default: standard
  enable:
    - asciicheck
    - bidichk
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - exptostd
    - fatcontext
    - gocheckcompilerdirectives
    - gocritic
    - intrange
    - makezero
    - mirror
    - misspell
    - nilnesserr
    - nolintlint
    - nosprintfhostport
    - reassign
    - revive
    - testifylint
    - unconvert
    - unparam
    - usestdlibvars
    - usetesting
    - wastedassign
  settings:
    # Imports run one way: leaves, stages, engine, outputs, then daemon and batch.
    depguard:
      rules:
        leaves:
          files: ["${base-path}/internal/alert/**", "${base-path}/internal/codec/**", "${base-path}/internal/interval/**", "${base-path}/internal/model/**", "${base-path}/internal/setting/**", "${base-path}/internal/stat/**", "!$test"]
          list-mode: lax
          allow:
            - monitord/internal/model
            - monitord/internal/profile$
          deny:
            - {pkg: monitord/, desc: a leaf imports no stage}
        reading:
          files: ["${base-path}/watch/**", "${base-path}/internal/profile/**", "${base-path}/internal/aggregate/**", "${base-path}/internal/ingest/**", "!$test"]
          list-mode: lax
          allow:
            - monitord/watch
            - monitord/internal/aggregate
            - monitord/internal/archive
            - monitord/internal/codec
            - monitord/internal/interval
            - monitord/internal/model
            - monitord/internal/profile
            - monitord/internal/setting
            - monitord/internal/stat$
          deny:
            - {pkg: monitord/, desc: reading precedes the join}
        detection:
          files: ["${base-path}/detect/**", "${base-path}/internal/join/**", "!$test"]
          list-mode: lax
          allow:
            - monitord/detect
            - monitord/internal/join
            - monitord/internal/alert
            - monitord/internal/codec
            - monitord/internal/interval
            - monitord/internal/model
            - monitord/internal/profile$
            - monitord/internal/setting
            - monitord/internal/stat$
          deny:
            - {pkg: monitord/, desc: detection knows no format or sink}
        engine:
          files: ["${base-path}/internal/engine/**", "!$test"]
          list-mode: lax
          allow:
            - monitord/detect
            - monitord/internal/join
            - monitord/internal/logseries
            - monitord/internal/alert
            - monitord/internal/codec
            - monitord/internal/interval
            - monitord/internal/model
            - monitord/internal/profile$
            - monitord/internal/setting
            - monitord/internal/stat$
          deny:
            - {pkg: monitord/, desc: the engine returns events}
        sinks:
          files: ["${base-path}/sink/**", "!$test"]
          list-mode: lax
          allow:
            - monitord/sink
            - monitord/internal/alert
            - monitord/internal/codec
            - monitord/internal/secret
            - monitord/internal/setting
            - monitord/internal/store
            - monitord/internal/subprocess
          deny:
            - {pkg: monitord/, desc: a sink sees only alerts and points}
        outputs:
          files: ["${base-path}/internal/advisor/**", "${base-path}/internal/goodput/**", "${base-path}/internal/hardware/**", "${base-path}/internal/hosts/**", "${base-path}/internal/points/**", "${base-path}/internal/relay/**", "${base-path}/internal/report/**", "${base-path}/internal/rootcause/**", "${base-path}/internal/store/**", "!$test"]
          deny:
            - {pkg: monitord/internal/batch, desc: only the wiring imports it}
            - {pkg: monitord/internal/config, desc: only the wiring imports it}
            - {pkg: monitord/internal/daemon, desc: only the wiring imports it}
    misspell:
      ignore-rules: [monitord]
    nolintlint:
      require-explanation: true
      require-specific: true
    testifylint:
      disable:
        - float-compare # many expected values are exact
        - require-error
  exclusions:
    generated: strict
    presets:
      - std-error-handling
    rules:
      # The classic dashboard schema is the one that Grafana before version 12 can load.
      - linters: [staticcheck]
        text: SA1019.*dashboardv2

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
