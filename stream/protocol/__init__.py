"""Every stored or transmitted record, and the names of the topics."""
