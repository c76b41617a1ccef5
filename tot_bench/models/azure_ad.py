"""Azure AD (Microsoft Entra ID) access tokens, from the azure-identity package."""

from tot_bench.core import UserError

TOKEN_SCOPE = "https://ai.azure.com/.default"
AUTHENTICATION_HINT = "Run `az login`, and check that the account has a role on the Azure OpenAI resource."


class AzureTokenProvider:
    """Gets tokens from Azure's default credential chain. azure-identity caches each token and refreshes it."""

    def __init__(self) -> None:
        try:
            from azure.identity.aio import DefaultAzureCredential, get_bearer_token_provider
        except ImportError:
            raise UserError("model.azure_ad=true needs the extra azure: pip install 'tot-bench[azure]'.") from None
        self._credential = DefaultAzureCredential()
        self._get_token = get_bearer_token_provider(self._credential, TOKEN_SCOPE)

    async def get_token(self) -> str:
        from azure.core.exceptions import AzureError

        try:
            return await self._get_token()
        except AzureError as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise UserError(f"Cannot get an Azure AD token: {cause}. {AUTHENTICATION_HINT}") from None

    async def close(self) -> None:
        await self._credential.close()
