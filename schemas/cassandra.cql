CREATE KEYSPACE IF NOT EXISTS "funnelstream" WITH replication = {'class': 'NetworkTopologyStrategy', 'datacenter1': 3};
CREATE TABLE IF NOT EXISTS "funnelstream".catalog (name text PRIMARY KEY, data blob);
CREATE TABLE IF NOT EXISTS "funnelstream".totals (format int, generation int, shard int, tally text, funnel text, bucket bigint, part int, data blob, PRIMARY KEY ((format, generation, shard), tally, funnel, bucket, part)) WITH compaction = {'class': 'LeveledCompactionStrategy'};
CREATE TABLE IF NOT EXISTS "funnelstream".conversion_rate (company text, ad text, product text, count counter, PRIMARY KEY (company, ad, product));
CREATE TABLE IF NOT EXISTS "funnelstream".step_counts (funnel text, position int, step text, count counter, PRIMARY KEY (funnel, position, step));
CREATE TABLE IF NOT EXISTS "funnelstream".transition_counts (funnel text, from_step text, to_step text, count counter, PRIMARY KEY (funnel, from_step, to_step));
