"""Showing a report. `wording` says each fact once, and `terminal` and `page` lay the same words out."""
