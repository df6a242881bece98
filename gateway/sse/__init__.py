"""Reading server-sent events and their JSON, whoever wrote them."""
