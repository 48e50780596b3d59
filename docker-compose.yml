# A cluster on one machine. Start it with `docker compose up`, and add workers with `--scale worker=3`.
# Neither server asks for a password, so their ports are published on loopback only.
name: funnelstream

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    # Setting any property drops the image's own file, so all of them are here.
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_LISTENERS: HOST://:9092,CONTAINERS://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,CONTAINERS://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # A topic made by a stray producer would get one partition and a week's retention.
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      interval: 15s
      timeout: 15s
      retries: 5
      start_period: 60s

  cassandra:
    image: cassandra:5.0.8
    restart: unless-stopped
    ports: ["127.0.0.1:9042:9042"]
    volumes: ["cassandra:/var/lib/cassandra"]
    environment:
      CASSANDRA_CLUSTER_NAME: funnelstream
      MAX_HEAP_SIZE: 1G
      MAX_DIRECT_MEMORY_SIZE: 512M
    # By default a lone node loses acknowledged writes when it is killed, and no variable changes that.
    entrypoint:
      - bash
      - -ec
      - |
        sed -i -e 's/^commitlog_sync:.*/commitlog_sync: batch/' -e '/^commitlog_sync_period/d' \
          /etc/cassandra/cassandra.yaml
        exec docker-entrypoint.sh cassandra -f
    healthcheck:
      test: [CMD, cqlsh, --execute, SELECT release_version FROM system.local]
      interval: 15s
      timeout: 15s
      retries: 5
      start_period: 90s

  worker:
    build: .
    command: [worker]
    restart: unless-stopped
    init: true
    stop_grace_period: 30s
    # A volume with no name is one to a container, so workers never share a directory.
    volumes: [/data]
    environment:
      FUNNELSTREAM_KAFKA: kafka:19092
      FUNNELSTREAM_CASSANDRA: cassandra:9042
    depends_on:
      kafka: {condition: service_healthy}
      cassandra: {condition: service_healthy}

  # Start it with `docker compose --profile serve up`, once both tokens are set: inside its container it has to
  # listen on every address. See docs/serve.md.
  serve:
    profiles: [serve]
    build: .
    command: [serve, --host, 0.0.0.0]
    restart: on-failure:3
    init: true
    ports: ["127.0.0.1:8000:8000"]
    environment:
      FUNNELSTREAM_KAFKA: kafka:19092
      FUNNELSTREAM_CASSANDRA: cassandra:9042
      FUNNELSTREAM_WRITE_KEY: ${FUNNELSTREAM_WRITE_KEY:-}
      FUNNELSTREAM_READ_TOKEN: ${FUNNELSTREAM_READ_TOKEN:-}
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8000/healthz').raise_for_status()"]
      interval: 15s
      timeout: 15s
      retries: 5
      start_period: 90s
    depends_on:
      kafka: {condition: service_healthy}
      cassandra: {condition: service_healthy}
      worker: {condition: service_started}

volumes:
  kafka:
  cassandra:
