"""The broker implementation on Kafka. No other package imports aiokafka."""
