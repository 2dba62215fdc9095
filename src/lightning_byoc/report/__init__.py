"""`report.html`, which says where a job's time went. Nothing here imports torch."""
