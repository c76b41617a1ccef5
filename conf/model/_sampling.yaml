# Shared by every model.
temperature: ${oc.select:task.suggests.temperature,0.7}
max_tokens: null  # null uses the backend's default
top_p: null
top_k: null  # 0 keeps every token
min_p: null
thinking: null  # true or false; null uses the model's default
reasoning_effort: null  # the provider's level, such as low or high
thinking_tokens: null  # reasoning budget; at this length, reasoning is closed and the model answers
min_thinking_tokens: null  # if the reasoning of a solution ends sooner, "Wait" is appended and it continues
price: null  # {input: ..., output: ..., cached: ...} in USD per million tokens
