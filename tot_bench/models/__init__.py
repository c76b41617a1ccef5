"""Model backends, and the cache, rate limits, retries and cost limit that all requests pass through."""
