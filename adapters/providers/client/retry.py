"""One model call: queueing, attempts and retries, ending in a reply or a `ModelError`."""

import asyncio
import re

from msgspec.structs import replace

from sennit.actors.content.usage import ZERO_USAGE, Usage
from sennit.actors.errors import AuthError, BadRequest, ModelError
from sennit.actors.models.model import Reply, Request, TextSink
from sennit.runtime.lowlevel import compute_backoff, get_current_turn, log_warning

from ..errors import AttemptError
from ..protocols.base import CachePlan
from ..protocols.quirks import PER_CONVERSATION_QUIRKS, Quirks, infer_quirks
from ..transport.rate_limiter import TokenReservation
from .attempt import Attempt
from .endpoint import Endpoint, ResolvedProviderConfig
from .prompt_cache import BYTES_PER_TOKEN, CacheWriteLock

MAX_OVERLOAD_RETRIES = 20
INITIAL_BACKOFF, MAX_BACKOFF = 0.5, 8.0
_MAX_ERROR_LENGTH = 600
_DEFAULT_OUTPUT_TOKEN_ESTIMATE = 1024


class RetryingRequest:
    """Sends a request until an attempt succeeds or no retry is permitted."""

    _queued_seconds = 0.0
    _retry_count = 0
    _overload_retry_count = 0
    _possibly_billed = False
    """Whether the provider may have billed for a failed attempt."""
    _in_flight = False
    _cache_plan: CachePlan | None = None
    _cache_lock: CacheWriteLock | None = None

    def __init__(
        self,
        model_name: str,
        config: ResolvedProviderConfig,
        endpoint: Endpoint,
        request: Request,
        on_text: TextSink | None,
    ) -> None:
        self._model_name = model_name
        self._config = config
        self._endpoint = endpoint
        self._request = request
        self._on_text = on_text
        self._last_progress_count = endpoint.limiter.progress_count
        self._inferred_quirks: Quirks = frozenset()

    @property
    def is_unbilled(self) -> bool:
        """Whether no attempt is in flight, and the provider cannot have billed an earlier one."""
        return not (self._in_flight or self._possibly_billed)

    async def fetch_reply(self) -> Reply:
        """Run attempts until one returns a reply, or raise the last attempt's `ModelError`."""
        config, endpoint, request = self._config, self._endpoint, self._request
        limiter, encoder = endpoint.limiter, config.encoder
        if not request.conversation.length:
            raise BadRequest(
                f"The request to {self._model_name} has no messages. "
                "Add one first, for example with L.user."
            )
        if config.limits is not None:
            limiter.apply_limits(config.limits)
        while True:
            attempt = Attempt(endpoint, config, encoder.decoder_class(encoder.origin, request))
            try:
                if config.min_cache_size is not None and request.size >= config.min_cache_size:
                    await self._coordinate_cache_write(config.min_cache_size)
                reservation = None if limiter.try_acquire_slot() else await self._wait_for_slot()
                progress_at_send = limiter.progress_count
                try:
                    quirks = self._get_quirks()
                    body, stream = self._encode_request(quirks)
                    on_start = None if self._cache_plan is None else self._finish_cache_write
                    self._in_flight = True
                    message, stop = await attempt.send_request(
                        body, stream, self._on_text, on_start
                    )
                    break
                except AttemptError as error:
                    self._in_flight = False
                    if error.overloaded:
                        limiter.record_rejection(progress_at_send, error.retry_after)
                    delay = self._prepare_retry(error, attempt, quirks, body)
                    final_error = self._build_model_error(error, attempt) if delay is None else None
                finally:
                    if reservation is not None and not (used := self._get_usage(attempt)).estimated:
                        limiter.record_usage(reservation, used.tokens)
                    limiter.release_slot()
            except (UnicodeEncodeError, RecursionError) as error:
                if attempt.accepted:
                    raise  # The request was already sent, so `on_text` raised this error.
                raise self._convert_encode_error(error) from None
            finally:
                if self._cache_lock is not None:
                    self._cache_lock.release()
            # Raise outside `except` to omit `__context__`: aiohttp's errors contain the API key.
            if final_error is not None:
                raise final_error
            if delay:
                self._queued_seconds += delay
                await asyncio.sleep(delay)

        if self._inferred_quirks:
            self._save_inferred_quirks()
        return Reply(message, self._get_usage(attempt), stop, self._queued_seconds)

    def _get_usage(self, attempt: Attempt) -> Usage:
        if self._possibly_billed:
            return replace(attempt.decoder.usage, estimated=True)
        return attempt.decoder.usage if attempt.accepted else ZERO_USAGE

    def _get_quirks(self) -> Quirks:
        encoder = self._config.encoder
        quirks = self._endpoint.learned_quirks.get(encoder.origin, encoder.quirks)
        return quirks | self._inferred_quirks if self._inferred_quirks else quirks

    def _encode_request(self, quirks: Quirks) -> tuple[bytes, bool]:
        """Return the request body, and whether it requests a streaming response."""
        # The holder of a cache lock streams, so that it can release the lock at the first event.
        stream = self._on_text is not None or (
            self._cache_lock is not None and "no leader streaming" not in quirks
        )
        encoder, request = self._config.encoder, self._request
        fragments = encoder.encode_messages(request.conversation, quirks)
        return encoder.encode_request(request, fragments, stream, quirks, self._cache_plan), stream

    async def _coordinate_cache_write(self, min_size: int) -> None:
        """Choose the cache breakpoints, and wait while another request writes a shared prefix."""
        cache, get_time = self._endpoint.prompt_cache, self._endpoint.loop.time
        start_time = get_time()
        if self._cache_plan is None:
            encoder, request = self._config.encoder, self._request
            fragments = encoder.encode_messages(request.conversation, self._get_quirks())
            self._cache_plan = await cache.create_plan(encoder.origin, request, fragments, min_size)
        self._cache_lock = await cache.acquire_write_lock(self._cache_plan, min_size)
        self._queued_seconds += get_time() - start_time

    def _finish_cache_write(self) -> None:
        if self._cache_plan is not None:
            self._endpoint.prompt_cache.record_write(self._cache_plan)
        if self._cache_lock is not None:
            self._cache_lock.release()

    async def _wait_for_slot(self) -> TokenReservation:
        request, get_time, turn = self._request, self._endpoint.loop.time, get_current_turn()
        output_tokens = request.max_tokens or _DEFAULT_OUTPUT_TOKEN_ESTIMATE
        reservation = TokenReservation(request.size // BYTES_PER_TOKEN + output_tokens)
        origin = None if turn is None else turn.origin_id
        start_time = get_time()
        await self._endpoint.limiter.acquire_slot(origin, reservation)
        self._queued_seconds += get_time() - start_time
        return reservation

    def _prepare_retry(
        self, error: AttemptError, attempt: Attempt, quirks: Quirks, body: bytes
    ) -> float | None:
        """Update the retry state, and return the delay in seconds, or None if `error` is final."""
        if attempt.text_delivered:
            return None
        if error.status in (400, 422, 500) and not attempt.accepted:
            for quirk in infer_quirks(str(error)[:_MAX_ERROR_LENGTH]):
                if self._encode_request(quirks | {quirk})[0] != body:
                    self._inferred_quirks |= {quirk}
                    return 0.0
        if not error.retryable:
            return None

        # A rejection while the server accepts other requests does not count against `retries`.
        progress_count = self._endpoint.limiter.progress_count
        is_contention = error.overloaded and progress_count != self._last_progress_count
        if is_contention and self._overload_retry_count < MAX_OVERLOAD_RETRIES:
            self._overload_retry_count += 1
        elif self._retry_count < self._config.retries:
            self._retry_count += 1
        else:
            return None
        self._last_progress_count = progress_count
        self._possibly_billed |= attempt.accepted and (
            error.status is None or bool(attempt.decoder.text_chunks)
        )
        if error.retry_after is not None:
            return error.retry_after
        delay_count = max(self._retry_count - 1, 0)
        return compute_backoff(delay_count, INITIAL_BACKOFF, MAX_BACKOFF, jitter=0.5)

    def _save_inferred_quirks(self) -> None:
        encoder, learned_quirks = self._config.encoder, self._endpoint.learned_quirks
        known_quirks = learned_quirks.get(encoder.origin, encoder.quirks)
        if new_quirks := self._inferred_quirks - known_quirks:
            learned_quirks[encoder.origin] = known_quirks | (new_quirks - PER_CONVERSATION_QUIRKS)
            log_warning(
                "request modified after the provider rejected it",
                model=self._model_name,
                changes=sorted(new_quirks),
            )

    def _convert_encode_error(self, error: Exception) -> BadRequest:
        subject = f"A schema or message in the request to {self._model_name}"
        if isinstance(error, RecursionError):
            return BadRequest(f"{subject} is nested too deeply to encode as JSON.")
        return BadRequest(f"{subject} is not valid Unicode: {error}")

    def _build_model_error(self, error: AttemptError, attempt: Attempt) -> ModelError:
        address = self._config.address
        reason = address.redact_credentials(str(error), self._config.header_secrets)
        # Remove line breaks and terminal control characters from the server's text.
        reason = re.sub(r"[\x00-\x20\x7f-\x9f]+", " ", reason).strip()[:_MAX_ERROR_LENGTH]
        # The HTTP server matches " at {address!r} answered" to remove the URL from its responses.
        status = f" answered {error.status}" if error.status and not attempt.accepted else ""
        details = []
        if retry_count := self._retry_count + self._overload_retry_count:
            details.append(f"tried {retry_count + 1} times")
        if error.retry_after:
            details.append(f"the server requested a pause of {round(error.retry_after, 1):g} s")
        if error.error_type is AuthError and not address.api_key:
            details.append("no API key was sent: pass api_key or api_key_env")
        suffix = f" ({'; '.join(details)})" if details else ""
        return error.error_type(
            f"{self._model_name} at {address!r}{status}: {reason}{suffix}",
            text="".join(attempt.decoder.text_chunks),
            usage=self._get_usage(attempt),
            status=error.status,
        )
