// An ASP.NET Core app that runs workloads with known results, on the same requests as Scenarios.cs.
// It prints "port N" for itself and "dependency N" for a socket that accepts but never responds.
// The database event sources are mocks, with the names and fields of the real drivers' events.

using System;
using System.Diagnostics;
using System.Diagnostics.Tracing;
using System.IO;
using System.Linq;
using System.Net;
using System.Net.Http;
using System.Net.Sockets;
using System.Runtime.CompilerServices;
using System.Threading;
using System.Threading.Tasks;
using Microsoft.AspNetCore.Builder;
using Microsoft.AspNetCore.Hosting;
using Microsoft.AspNetCore.Mvc;
using Microsoft.Extensions.DependencyInjection;
using Microsoft.Extensions.Hosting;
using Microsoft.Extensions.Logging;

public sealed class CartController : ControllerBase
{
    public string Show(string id) => id;
}

sealed class StormException() : Exception("thrown in a loop");

sealed class FatalException() : Exception("not handled");

[EventSource(Name = "Npgsql.Sql")]
sealed class NpgsqlEvents : EventSource
{
    [Event(3)] public void CommandStart(string sql) => WriteEvent(3, sql);
    [Event(4)] public void CommandStop() => WriteEvent(4);
}

[EventSource(Name = "Microsoft.Data.SqlClient.EventSource")]
sealed class SqlClientEvents : EventSource
{
    public static class Keywords { public const EventKeywords ExecutionTrace = (EventKeywords)1; }

    [Event(1, Keywords = Keywords.ExecutionTrace)]
    public void BeginExecute(int objectId, string dataSource, string database, string commandText, string message) =>
        WriteEvent(1, new object[] { objectId, dataSource, database, commandText, message });

    [Event(2, Keywords = Keywords.ExecutionTrace)]
    public void EndExecute(int objectId, int compositeState, int sqlExceptionNumber, string message) =>
        WriteEvent(2, new object[] { objectId, compositeState, sqlExceptionNumber, message });
}

static class WebScenarios
{
    static readonly HttpClient Client = new(new SocketsHttpHandler { UseProxy = false });
    static readonly TcpListener Dependency = new(IPAddress.Loopback, 0);
    static readonly NpgsqlEvents Npgsql = new();
    static readonly SqlClientEvents SqlClient = new();
    static readonly DiagnosticListener EntityFramework = new("Microsoft.EntityFrameworkCore");
    static readonly SemaphoreSlim Mutex = new(1), Signal = new(0);
    static readonly object HeldLock = new(), ContendedLock = new();
    static long waitedTicks;
    static int port;
    static object latestAllocation;

    static void Main()
    {
        var builder = WebApplication.CreateBuilder();
        builder.Logging.ClearProviders();
        builder.WebHost.UseUrls("http://127.0.0.1:0");
        builder.Services.AddControllers();
        var app = builder.Build();
        app.MapGet("/users/{name}/orders/{id}", async (string name, int id) => { await Task.Delay(100); return name; });
        app.MapGet("/health", () => "ok");
        app.MapGet("/hang/{token}", () => Task.Delay(Timeout.Infinite));
        app.MapControllerRoute("default", "{controller}/{action}/{id?}");
        app.Start();
        Dependency.Start();
        port = new Uri(app.Urls.First()).Port;
        new Thread(() => { Console.In.ReadToEnd(); Process.GetCurrentProcess().Kill(); }).Start();
        Console.WriteLine($"port {port}\ndependency {((IPEndPoint)Dependency.LocalEndpoint).Port}\nready");
        for (var index = 1; ; index++)
        {
            while (!File.Exists($"request-{index}") || new FileInfo($"request-{index}").Length == 0) Thread.Sleep(10);
            RunWorkload(File.ReadAllText($"request-{index}"));
            Console.WriteLine($"done {index}");
        }
    }

    static void RunWorkload(string name)
    {
        switch (name)
        {
            case "requests":
                _ = Client.GetAsync($"http://127.0.0.1:{port}/hang/path-hunter2");
                _ = Client.GetAsync($"http://{Dependency.LocalEndpoint}/?key=query-hunter2");
                foreach (var user in new[] { "alice", "bob", "carol" })
                {
                    Client.GetStringAsync($"http://localhost:{port}/users/{user}/orders/1").Wait();
                    Client.GetStringAsync($"http://localhost:{port}/Cart/Show/{user}").Wait();
                }
                Client.GetAsync($"http://localhost:{port}/unknown/alice").Wait();
                Client.PostAsync($"http://localhost:{port}/users/alice/orders/1", null).Wait();
                for (var attempt = 0; attempt < 2; attempt++) Client.GetAsync($"http://localhost:{port}/health").Wait();
                break;
            case "driver-commands":
                Npgsql.CommandStart("SELECT 'sql-hunter2'");
                SqlClient.BeginExecute(7, "tcp:sql-1,1433", "shop", "SELECT 'sql-hunter2'", "");
                Thread.Sleep(100);
                SqlClient.EndExecute(7, 1, 0, "");
                Npgsql.CommandStop();
                break;
            case "npgsql-round-trips":
                using (var client = new TcpClient())
                {
                    client.Connect((IPEndPoint)Dependency.LocalEndpoint);
                    using var server = Dependency.AcceptTcpClient();
                    for (var index = 0; index < 3; index++)
                    {
                        Npgsql.CommandStart("SELECT 1");
                        client.GetStream().WriteByte(1);
                        Thread.Sleep(300);
                        server.GetStream().WriteByte(2);
                        client.GetStream().ReadByte();
                        Npgsql.CommandStop();
                        Thread.Sleep(100);
                    }
                }
                break;
            case "entity-framework-command":
                const string prefix = "Microsoft.EntityFrameworkCore.Database.Command";
                var command = new { Connection = new { DataSource = "tcp://pg-1:5432" }, Text = "sql-hunter2" };
                EntityFramework.Write($"{prefix}.CommandExecuting", command);
                Thread.Sleep(100);
                EntityFramework.Write($"{prefix}.CommandExecuted", command);
                break;
            case "semaphore":
            case "cancellable-semaphore":
                var token = name == "semaphore" ? default : new CancellationTokenSource().Token;
                var consumer = ConsumeSignalsAsync();
                Task.WhenAll(Enumerable.Range(0, 6).Select(_ => PostInvoicesAsync(token))).Wait();
                StartThread("producer", () => Signal.Release());
                consumer.Wait();
                break;
            case "lock":
                var threads = Enumerable.Range(0, 4).Select(_ => StartThread("contender", ReserveStock)).ToList();
                threads.ForEach(thread => thread.Join());
                Console.WriteLine($"waited_ms {waitedTicks / TimeSpan.TicksPerMillisecond}");
                break;
            case "block-threads":
                Monitor.Enter(HeldLock);
                Action[] blockers = [BlockOnLock, BlockOnSemaphore, BlockOnTask, BlockInSleep, BlockOnSocket, BlockOnEvent];
                blockers.Select(blocker => StartThread(blocker.Method.Name, blocker)).ToList().ForEach(WaitUntilAsleep);
                break;
            case "storm":
                var count = 0;
                for (var stopwatch = Stopwatch.StartNew(); stopwatch.Elapsed.TotalSeconds < 5; count++)
                {
                    try { ThrowInStorm(); }
                    catch (StormException) { }
                }
                Console.WriteLine($"thrown {count}");
                break;
            case "retain":
                latestAllocation = Enumerable.Range(0, 50_000).Select(_ => new byte[1000]).ToArray();
                GC.Collect();
                Console.WriteLine($"heap_bytes {GC.GetTotalMemory(false)}");
                break;
            case "crash":
                // A logging handler delays the abort beyond the runtime's next flush.
                AppDomain.CurrentDomain.UnhandledException += (_, _) => Thread.Sleep(2000);
                StartThread("crashing", ThrowFatalException).Join();
                break;
            default:
                throw new ArgumentException($"unknown workload {name}");
        }
    }

    static Thread StartThread(string name, Action action)
    {
        var thread = new Thread(() => action()) { Name = name };
        thread.Start();
        return thread;
    }

    static void WaitUntilAsleep(Thread thread)
    {
        while (!thread.ThreadState.HasFlag(System.Threading.ThreadState.WaitSleepJoin)) Thread.Sleep(10);
    }

    static async Task PostInvoicesAsync(CancellationToken token)
    {
        for (var index = 0; index < 10; index++)
        {
            await Mutex.WaitAsync(token);
            try { await Task.Delay(40); }
            finally { Mutex.Release(); }
        }
    }

    static async Task ConsumeSignalsAsync() => await Signal.WaitAsync();

    static void ReserveStock()
    {
        for (var index = 0; index < 5; index++)
        {
            var stopwatch = Stopwatch.StartNew();
            lock (ContendedLock)
            {
                Interlocked.Add(ref waitedTicks, stopwatch.Elapsed.Ticks);
                Thread.Sleep(60);
            }
            Thread.Sleep(5);
        }
    }

    static void BlockOnLock() { lock (HeldLock) port = 0; }

    static void BlockOnSemaphore() { new SemaphoreSlim(0).Wait(); port = 0; }

    static void BlockOnTask() { port = new TaskCompletionSource<int>().Task.Result; }

    static void BlockInSleep() { Thread.Sleep(Timeout.Infinite); port = 0; }

    static void BlockOnEvent() { new ManualResetEvent(false).WaitOne(); port = 0; }

    static void BlockOnSocket()
    {
        using var socket = new Socket(SocketType.Stream, ProtocolType.Tcp);
        socket.ConnectAsync(Dependency.LocalEndpoint).Wait();
        port = socket.Receive(new byte[1]);
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void ThrowInStorm() => throw new StormException();

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void ThrowFatalException() => throw new FatalException();
}
