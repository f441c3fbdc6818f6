"""Finding, querying and modifying configs."""
