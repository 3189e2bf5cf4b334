# The local stack. `tailbox up` supplies the ports and passwords.
#
# The native stack reads its versions (the image tags) and its server settings from this file and from
# connect-config/worker.env, so a change here changes both.
name: tailbox

services:
  postgres:
    image: postgres:18.6
    command: [postgres, --config_file=/etc/postgresql/tailbox.conf, --listen_addresses=*]
    configs:
      - source: postgres
        target: /etc/postgresql/tailbox.conf
    environment:
      POSTGRES_PASSWORD: ${TAILBOX_POSTGRES_PASSWORD:?run `tailbox up --compose` instead, which supplies the passwords and installs the schema}
    ports:
      - 127.0.0.1:${TAILBOX_POSTGRES_PORT:-5432}:5432
    shm_size: 256mb
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      # Over TCP: the temporary server that initialises the data already answers on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 2s
      retries: 60

  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:29093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_LISTENERS: CONTROLLER://:29093,INTERNAL://:19092,HOST://:9092
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:19092,HOST://127.0.0.1:${TAILBOX_BROKER_PORT:-9092}
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTROLLER:PLAINTEXT,INTERNAL:PLAINTEXT,HOST:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # Publishers create topics themselves, with the partition count that was asked for.
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      # One broker: nothing to replicate to, and nobody to wait for.
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_TRANSACTION_STATE_LOG_NUM_PARTITIONS: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_CLEANER_DEDUPE_BUFFER_SIZE: 16777216
    ports:
      - 127.0.0.1:${TAILBOX_BROKER_PORT:-9092}:9092
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "localhost:19092", --list]
      interval: 30s
      timeout: 20s
      start_period: 120s
      start_interval: 3s

  connect:
    image: quay.io/debezium/connect:3.7.1.Final
    depends_on:
      kafka:
        condition: service_healthy
      postgres:
        condition: service_healthy
    env_file: connect-config/worker.env
    environment:
      BOOTSTRAP_SERVERS: kafka:19092
      # A name that survives a new container, so that the worker gets its task back at once.
      ADVERTISED_HOST_NAME: connect
      # One broker: nothing to replicate to.
      CONNECT_CONFIG_STORAGE_REPLICATION_FACTOR: 1
      CONNECT_OFFSET_STORAGE_REPLICATION_FACTOR: 1
      CONNECT_STATUS_STORAGE_REPLICATION_FACTOR: 1
      CONNECT_OFFSET_STORAGE_PARTITIONS: 1
      CONNECT_STATUS_STORAGE_PARTITIONS: 1
      # Read by the config provider. The image would log it under a name that starts with CONNECT_.
      TAILBOX_CONNECTOR_PASSWORD: ${TAILBOX_CONNECTOR_PASSWORD:?run `tailbox up --compose` instead, which supplies the passwords and installs the schema}
    ports:
      - 127.0.0.1:${TAILBOX_CONNECT_PORT:-8083}:8083
    healthcheck:
      test: [CMD, curl, -fsS, "http://localhost:8083/health"]
      interval: 3s
      retries: 60

configs:
  # A file, because ALTER SYSTEM cannot override a command-line setting.
  postgres:
    content: |
      wal_level = logical
      # A stuck slot is lost, and then repaired by `tailbox recover`, before it can fill the disk.
      max_slot_wal_keep_size = 10GB
      max_replication_slots = 20
      max_wal_senders = 20
      max_wal_size = 4GB
      shared_buffers = 512MB
      timezone = UTC

volumes:
  postgres:
  kafka:
