"""The worker: its Faust app, the five agents and the services that feed them."""
