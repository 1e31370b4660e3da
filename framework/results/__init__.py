"""The result folder, and what is made from it: tables, comparisons, reports and MLflow runs."""
