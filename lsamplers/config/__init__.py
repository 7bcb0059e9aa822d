"""From YAML to samplers and loader options."""
