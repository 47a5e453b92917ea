"""HTML reports, tile overlays and plots."""
