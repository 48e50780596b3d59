"""Result objects computed from aggregates. The API, the web views and the workers share this code."""
