"""The plug-ins for vLLM and SGLang. The engines import these entry points in every process, so
they do nothing more until CUBINET_PLUGIN asks for it."""

import os

PARTS = ("attention", "linear", "experts", "recurrent")


def chosen_parts() -> list[str]:
    """An engine only logs a plug-in's Exception, and then serves without it. So this exits."""
    text = os.environ.get("CUBINET_PLUGIN", "")
    words = {word.strip() for word in text.lower().split(",")} - {""}
    if words <= {"0", "false", "no", "off", "none"}:
        return []
    if words <= {"1", "true", "yes", "on", "all"}:
        return list(PARTS)
    if words <= set(PARTS):
        return sorted(words)
    raise SystemExit(f"CUBINET_PLUGIN is {text!r}; accepted: 1, 0, or a list of {', '.join(PARTS)}")


def choose_vllm_platform() -> str | None:
    """On the simulated driver there is no CUDA platform to build on; docs/testing.md has one."""
    if chosen_parts() and not os.environ.get("CUBINET_SIMULATOR"):
        return "cubinet.plugins.vllm.cuda.Platform"
    return None


def register_in_vllm() -> None:
    if parts := chosen_parts():
        from cubinet.plugins.vllm import register

        register(parts)


def register_in_sglang() -> None:
    parts = chosen_parts()
    if not parts:
        return
    try:
        from cubinet.plugins.sglang import register

        register(parts)
    except Exception as error:
        raise SystemExit(f"cubinet's plug-in does not fit this SGLang: {error!r}") from error
