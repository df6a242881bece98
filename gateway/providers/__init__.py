"""What is known of each provider of upstreams: its defaults, its rules for requests, and its errors."""
