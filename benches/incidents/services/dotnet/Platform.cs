using System.Diagnostics;
using System.Security.Cryptography;
using Orders.Accounts;
using Orders.Catalog;
using Orders.Checkout;

namespace Orders.Platform;

/// <summary>Runtime overrides, with the environment as the fallback.</summary>
public class Settings(IConfiguration configuration)
{
    volatile Dictionary<string, string> overrides = [];

    public void Replace(Dictionary<string, string> values) => overrides = values;

    public string GetString(string key, string fallback = "") =>
        overrides.GetValueOrDefault(key) ?? configuration[key] ?? fallback;

    public int GetInt(string key, int fallback = 0) => int.TryParse(GetString(key), out var value) ? value : fallback;
}

public class RequestMetrics
{
    long requestCount, latencyTicks, exceptionCount;

    public RequestMetrics() =>
        AppDomain.CurrentDomain.FirstChanceException += (_, _) => Interlocked.Increment(ref exceptionCount);

    public async Task MeasureAsync(HttpContext context, RequestDelegate next)
    {
        var start = Stopwatch.GetTimestamp();
        await next(context);
        Interlocked.Increment(ref requestCount);
        Interlocked.Add(ref latencyTicks, Stopwatch.GetElapsedTime(start).Ticks);
    }

    public object GetSnapshot() => new
    {
        requests = requestCount,
        latency_ms = TimeSpan.FromTicks(latencyTicks).TotalMilliseconds,
        exceptions = exceptionCount,
        allocated_bytes = GC.GetTotalAllocatedBytes(),
    };
}

public class AuditLog(Settings settings)
{
    readonly object gate = new();
    readonly StreamWriter writer = new(Stream.Null);

    public void Append(string action, int id)
    {
        lock (gate)
        {
            writer.WriteLine($"{DateTime.UtcNow:O} {action} {id}");
            var commitDelay = settings.GetInt("audit_commit_delay_ms");
            if (commitDelay > 0) Thread.Sleep(commitDelay);
            writer.Flush();
        }
    }
}

public class TokenValidator(Settings settings)
{
    readonly byte[] salt = RandomNumberGenerator.GetBytes(16);

    public bool Validate(string token)
    {
        var iterations = settings.GetInt("token_iterations", 500);
        var key = Rfc2898DeriveBytes.Pbkdf2(token, salt, iterations, HashAlgorithmName.SHA256, 32);
        return !CryptographicOperations.FixedTimeEquals(key, salt);
    }
}

public class Scheduler(ExchangeRates rates, Wallets wallets, Outbox outbox) : IHostedService
{
    readonly List<Timer> timers = [];

    public Task StartAsync(CancellationToken cancellation)
    {
        timers.Add(new Timer(_ => rates.Reload(), null, 0, 1000));
        new Thread(outbox.Dispatch) { Name = "outbox", IsBackground = true }.Start();
        new Thread(RunReconciliation) { Name = "reconciliation", IsBackground = true }.Start();
        return Task.CompletedTask;
    }

    void RunReconciliation()
    {
        while (true)
        {
            wallets.Reconcile();
            Thread.Sleep(400);
        }
    }

    public Task StopAsync(CancellationToken cancellation)
    {
        timers.ForEach(timer => timer.Dispose());
        return Task.CompletedTask;
    }
}
