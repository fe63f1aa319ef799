"""Built-in metrics, the selection metric, and decision threshold tuning."""
