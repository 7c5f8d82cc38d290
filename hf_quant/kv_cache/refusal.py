"""The error for whatever the quantized cache cannot serve."""


class CacheRefusal(ValueError):
    def __init__(self, what: str, reason: str) -> None:
        super().__init__(what, reason)
        self.what, self.reason = what, reason

    def __str__(self) -> str:
        return (
            f"hf_quant's quantized cache cannot serve {self.what}: {self.reason}. For a float "
            'cache, pass cache_implementation="dynamic" to generate, or set kv_cache="float".'
        )
