"""What is told of each request: metrics, a trace and a log line."""
