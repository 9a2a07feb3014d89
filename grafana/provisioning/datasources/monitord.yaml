# Grafana fills in these variables from its own environment. Do not add braces:
# Grafana expands that form twice, which truncates a value at a dollar sign.
apiVersion: 1
datasources:
  - name: monitord
    uid: monitord
    type: influxdb
    access: proxy
    url: $MONITORD_INFLUX_URL
    jsonData:
      version: InfluxQL
      dbName: monitord # the bucket
      httpMode: POST
      httpHeaderName1: Authorization
    secureJsonData:
      # For InfluxDB 1 the token is user:password.
      httpHeaderValue1: Token $MONITORD_INFLUX_TOKEN
