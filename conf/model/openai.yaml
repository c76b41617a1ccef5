# Any server with an OpenAI-compatible chat completions API.
defaults: [_sampling, _self_]

_target_: tot_bench.models.openai.OpenAI
name: null  # required
base_url: ${oc.env:OPENAI_BASE_URL,https://api.openai.com/v1}
dialect: null  # the provider whose reasoning and sampling fields to send; null infers it from base_url
api: null  # chat or responses; null uses chat completions unless the server requires the Responses API
api_key_env: null  # the variable that holds the API key; null sends OPENAI_API_KEY to the default base_url alone
extra_body: null  # more fields for each request, such as {service_tier: flex}
cache_as: null  # replaces base_url in the cache key, for a server whose address changes

concurrency: 512  # maximum requests in flight; reduced on rate limits and timeouts
requests_per_minute: null
tokens_per_minute: null
timeout: 1800  # inactivity timeout, in seconds
retries: 10
