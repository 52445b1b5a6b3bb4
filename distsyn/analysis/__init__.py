"""Pictures of results and of models."""
