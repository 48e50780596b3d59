shards: 2
by: [device]
exits: [declined]
snapshot_every: 100
