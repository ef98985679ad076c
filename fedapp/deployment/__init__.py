"""Real sites: the consortium's keys, the coordinator's service and each site's."""
