defaults: [openai, _self_]

dialect: ollama
base_url: http://localhost:11434/v1
api_key_env: OLLAMA_API_KEY  # needed only for the hosted service
concurrency: 8  # the server handles few requests at once and queues the rest

# No filter, so that the server's own defaults do not apply.
top_p: 1.0
top_k: 0
min_p: 0.0
