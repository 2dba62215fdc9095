"""What SageMaker hands over and expects back. Nothing here imports torch."""
