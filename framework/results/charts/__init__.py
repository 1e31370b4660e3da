"""The report's charts, each as SVG text."""
