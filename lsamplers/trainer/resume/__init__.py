"""From a checkpoint or an earlier fit back to a safe point."""
