"""The incidents: how each is switched on, its measurable effect, and the expected first finding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from load import CHECKOUT_SHARE, PRODUCT_SHARE


class Effect(Enum):
    """What the service's own metrics, or the operating system, must show on each affected host."""

    CPU = auto()
    ALLOCATION = auto()
    LATENCY = auto()
    EXCEPTIONS = auto()
    HEAP_GROWTH = auto()
    RSS_GROWTH = auto()
    HANG = auto()
    EXIT = auto()
    NEIGHBOR_CPU = auto()


class Scope(Enum):
    ONE_OF_MANY = ""
    TWO_OF_MANY = "-two-hosts"
    SINGLE_HOST = "-single-host"
    ALL_HOSTS = "-all-hosts"


@dataclass(frozen=True)
class Intensity:
    magnitude: float  # From 0 to 1.
    request_rate: float

    def interpolate(self, low: float, high: float) -> int:
        return round(low + (high - low) * self.magnitude)

    def divide_among_requests(self, low: float, high: float, route_share: float = PRODUCT_SHARE) -> int:
        """Converts an amount per second, from `low` to `high`, to an amount per request of one route."""
        return round(self.interpolate(low, high) / (self.request_rate * route_share))


@dataclass(frozen=True)
class Fault:
    """`subject` and the string values of `settings` may contain `{NAME}` for a dependency's address."""

    name: str
    effect: Effect
    kinds: tuple[str, ...]
    # Any one of these is correct. If empty, the function is not checked.
    functions: tuple[str, ...] = ()
    subject: str | None = None
    required_text: tuple[str, ...] = ()
    settings: Callable[[Intensity], Mapping[str, int | str]] = lambda _: {}
    fleet_settings: Mapping[str, int] = field(default_factory=dict)
    slow_dependency: str | None = None
    is_killed: bool = False
    retention_root: str | None = None


@dataclass(frozen=True)
class Incident:
    runtime: str
    fault: Fault
    scope: Scope = Scope.ONE_OF_MANY
    is_quick: bool = False

    @property
    def name(self) -> str:
        return f"{self.runtime}-{self.fault.name}{self.scope.value}"


def create_cpu_fault(function: str, key: str, unit_cost_us: float, route_share: float = PRODUCT_SHARE) -> Fault:
    """The setting `key` counts units of work. `unit_cost_us` is approximate, as is the total of 0.2 to 0.5 cores."""

    def get_settings(intensity: Intensity) -> dict[str, int]:
        return {key: intensity.divide_among_requests(200_000 / unit_cost_us, 500_000 / unit_cost_us, route_share)}

    return Fault("cpu", Effect.CPU, ("cpu",), (function,), settings=get_settings)


def saturate_fault(fault: Fault) -> Fault:
    """Scales a CPU fault to 0.7 to 0.9 cores, because without peers only saturation is an incident."""

    def get_settings(intensity: Intensity) -> Mapping[str, int | str]:
        return fault.settings(replace(intensity, magnitude=(5 + 2 * intensity.magnitude) / 3))

    return replace(fault, settings=get_settings)


def create_allocation_fault(function: str, low_row_count: int, high_row_count: int) -> Fault:
    def get_settings(intensity: Intensity) -> dict[str, int]:
        return {"search_page_size": intensity.interpolate(low_row_count, high_row_count)}

    return Fault("allocation", Effect.ALLOCATION, ("allocation", "gc"), (function,), settings=get_settings)


def create_convoy_fault(name: str, function: str, key: str = "audit_commit_delay_ms") -> Fault:
    """The lock is held for 85% to 105% of the time."""

    def get_settings(intensity: Intensity) -> dict[str, int]:
        return {key: intensity.divide_among_requests(850, 1050)}

    return Fault(name, Effect.LATENCY, ("lock_contention",), (function,), settings=get_settings)


def create_deadlock_fault(*functions: str) -> Fault:
    return Fault("deadlock", Effect.HANG, ("deadlock",), functions, settings=lambda _: {"settlement_window_ms": 500})


def create_exception_fault(function: str, exception_type: str) -> Fault:
    def get_settings(intensity: Intensity) -> dict[str, int]:
        return {"legacy_offers": intensity.divide_among_requests(300, 1500)}

    return Fault("exceptions", Effect.EXCEPTIONS, ("exceptions",), (function,), exception_type, settings=get_settings)


def create_crash_fault(function: str, settings: Mapping[str, int | str], text: str) -> Fault:
    return Fault("crash", Effect.EXIT, ("crash",), (function,), required_text=(text,), settings=lambda _: settings)


def create_dependency_fault(name: str, dependency: str, subject: str) -> Fault:
    return Fault(name, Effect.LATENCY, ("dependency",), subject=subject, slow_dependency=dependency)


HTTP = create_dependency_fault("http", "inventory", "{inventory_address}")
DATABASE = create_dependency_fault("database", "database", "{database_address}")
DNS = replace(
    create_dependency_fault("dns", "remote_dns", "{remote_postal_name}"),
    settings=lambda _: {"postal_address": "{remote_postal_address}"},
)
CONNECT = Fault(
    "connect",
    Effect.LATENCY,
    ("dependency",),
    subject="{blackhole_address}",
    settings=lambda intensity: {
        "postal_address": "{blackhole_address}",
        "postal_timeout_ms": intensity.interpolate(300, 900),
    },
)
# Every leak grows by 2 to 6 MiB a second.
LEAK = Fault(
    "leak",
    Effect.HEAP_GROWTH,
    ("memory_leak",),
    settings=lambda intensity: {"price_history_kib": intensity.divide_among_requests(2048, 6144)},
)
NATIVE_LEAK = Fault(
    "native-leak",
    Effect.RSS_GROWTH,
    ("native_memory",),
    required_text=("native",),
    settings=lambda intensity: {
        "label_reprints": 1,
        "label_rows": intensity.divide_among_requests(2048, 6144, CHECKOUT_SHARE),
    },
)
KILL = Fault("kill", Effect.EXIT, ("crash",), required_text=("KILL",), is_killed=True)
NEIGHBOR = Fault("neighbor", Effect.NEIGHBOR_CPU, ("cpu",), required_text=("logpack",))

DOTNET_CPU = create_cpu_fault("DiscountEngine.ApplyPromotions", "active_promotions", 3)
DOTNET_NATIVE_CPU = replace(
    create_cpu_fault("TokenValidator.Validate", "token_iterations", 0.5, CHECKOUT_SHARE), name="native-cpu"
)
DOTNET_ALLOCATION = create_allocation_fault("SearchService.FormatRows", 250, 500)
DOTNET_BLOCKING = Fault(
    "sync-over-async",
    Effect.LATENCY,
    ("blocking",),
    ("ShippingCalculator.GetContractPrice",),
    settings=lambda intensity: {"contract_carriers": intensity.interpolate(8, 20)},
)
DOTNET_LOCK = create_convoy_fault("lock", "AuditLog.Append")
DOTNET_SEMAPHORE = create_convoy_fault("semaphore", "ExchangeRates.ConvertAsync", "quote_interval_ms")
DOTNET_DEADLOCK = create_deadlock_fault("Wallets.Transfer", "Wallets.Reconcile")
DOTNET_HANG = Fault(
    "hang", Effect.HANG, ("deadlock", "blocking"), ("Outbox.Publish",), settings=lambda _: {"outbox_topic": "none"}
)
DOTNET_EXCEPTIONS = create_exception_fault("SupplierFeed.ParseLeadTime", "FormatException")
# The runtime reports the name of a static field, but not its class.
DOTNET_LEAK = replace(LEAK, required_text=("dotnet-heap",), retention_root="static Changed")
DOTNET_CRASH = create_crash_fault("ExchangeRates.Reload", {"currencies": "EUR,CHF"}, "KeyNotFoundException")

JAVA_CPU = create_cpu_fault("CatalogService.scoreSimilarity", "similarity_candidates", 80)
JAVA_LOCK = create_convoy_fault("reentrant-lock", "CatalogService.recordUsage")
JAVA_MONITOR = Fault(
    "monitor",
    Effect.LATENCY,
    ("lock_contention",),
    ("TaxTable.getRate",),
    required_text=("TaxTable.refresh",),
    settings=lambda intensity: {"tax_propagation_ms": intensity.interpolate(250, 600)},
)
GO_MUTEX = create_convoy_fault("mutex", "Service.recordUsage")

INCIDENTS = (
    Incident("dotnet10", DOTNET_CPU, is_quick=True),
    Incident("dotnet10", saturate_fault(DOTNET_CPU), Scope.SINGLE_HOST),
    Incident("dotnet10", DOTNET_NATIVE_CPU),
    Incident("dotnet10", DOTNET_ALLOCATION),
    Incident("dotnet10", HTTP, is_quick=True),
    Incident("dotnet10", HTTP, Scope.ALL_HOSTS),
    Incident("dotnet10", DNS),
    Incident("dotnet10", CONNECT),
    Incident("dotnet10", DOTNET_BLOCKING),
    Incident("dotnet10", DOTNET_LOCK),
    Incident("dotnet10", DOTNET_LOCK, Scope.SINGLE_HOST),
    Incident("dotnet10", DOTNET_SEMAPHORE),
    Incident("dotnet10", DOTNET_EXCEPTIONS, is_quick=True),
    Incident("dotnet10", DOTNET_EXCEPTIONS, Scope.ALL_HOSTS),
    Incident("dotnet10", NEIGHBOR),
    Incident("dotnet10", DOTNET_DEADLOCK, is_quick=True),
    Incident("dotnet10", DOTNET_HANG),
    Incident("dotnet10", DOTNET_LEAK),
    Incident("dotnet10", replace(NATIVE_LEAK, functions=("LabelRenderer.Render",))),
    Incident("dotnet10", DOTNET_CRASH),
    Incident("dotnet8", DOTNET_CPU),
    Incident("dotnet8", DOTNET_ALLOCATION, Scope.TWO_OF_MANY),
    Incident("dotnet8", HTTP),
    Incident("dotnet8", DOTNET_BLOCKING, Scope.ALL_HOSTS),
    Incident("dotnet8", DOTNET_SEMAPHORE),
    Incident("dotnet8", DOTNET_EXCEPTIONS),
    Incident("dotnet8", DOTNET_LEAK, Scope.SINGLE_HOST),
    Incident("java25", JAVA_CPU),
    Incident("java25", create_allocation_fault("CatalogService.formatRows", 300, 600)),
    Incident("java25", HTTP),
    Incident("java25", JAVA_LOCK, is_quick=True),
    Incident("java25", create_exception_fault("CatalogService.parseLeadTime", "NumberFormatException")),
    Incident("java25", LEAK),
    Incident("java25", KILL),
    Incident("java17", JAVA_CPU),
    Incident("java17", DATABASE),
    Incident("java17", JAVA_MONITOR),
    Incident("java17", NATIVE_LEAK),
    Incident("java17", create_deadlock_fault("AccountBook.transfer", "AccountBook.reconcile")),
    Incident("go", create_cpu_fault("Service.applyPromotions", "active_promotions", 10), is_quick=True),
    Incident("go", create_allocation_fault("catalog.formatRows", 350, 650)),
    Incident("go", GO_MUTEX),
    Incident("go", replace(GO_MUTEX, fleet_settings={"mutex_profile_fraction": 5}), Scope.ALL_HOSTS),
    Incident("go", create_deadlock_fault("Book.Transfer", "Book.Reconcile")),
    Incident("go", LEAK),
    Incident("go", create_crash_fault("Service.RebalanceShards", {"shard_count": 6}, "index out of range")),
    Incident("python", create_cpu_fault("apply_promotions", "active_promotions", 3)),
    Incident("python", create_convoy_fault("lock", "record_usage")),
    Incident("python", create_deadlock_fault("transfer", "reconcile")),
    Incident("python", replace(LEAK, effect=Effect.RSS_GROWTH, kinds=("memory_leak", "native_memory"))),
    Incident("native", create_cpu_fault("Thumbnailer::sharpen", "filter_passes", 90, PRODUCT_SHARE + CHECKOUT_SHARE)),
    Incident("native", create_deadlock_fault("Quotas::charge", "Quotas::reconcile")),
    Incident(
        "native",
        replace(
            NATIVE_LEAK,
            functions=("Thumbnailer::store_preview",),
            settings=lambda intensity: {
                "preview_kib": intensity.divide_among_requests(2048, 6144, PRODUCT_SHARE + CHECKOUT_SHARE)
            },
        ),
    ),
    # Without a core dump, a segmentation fault leaves no stack.
    Incident("native", replace(create_crash_fault("", {"active_volume": 1}, "SEGV"), functions=())),
)
