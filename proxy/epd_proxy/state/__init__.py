"""What processes and replicas share: quotas, registrations and drains. Requests read copies."""
