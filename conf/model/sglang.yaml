defaults: [vllm, _self_]

dialect: sglang
base_url: http://localhost:30000/v1
api_key_env: SGLANG_API_KEY  # needed only if the server was started with one
