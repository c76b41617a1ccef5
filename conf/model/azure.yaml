# model.name is the name of the deployment.
defaults: [openai, _self_]

base_url: ${oc.env:AZURE_OPENAI_ENDPOINT}/openai/v1
api_key_env: AZURE_OPENAI_API_KEY
azure_ad: false  # true uses Azure AD tokens from azure-identity instead of the key
