// A small app with known faults, for fleetcap to find.
//
//   shop [--cpu PERCENT] [--seconds LIMIT] [--allocate] [--contend] [--starve] [--web] [--sell]
//
// It prints "ready PID" (and its address, with --web), and ends when its input closes or after
// the limit, so that a test that dies leaves nothing running. With --sell, each line of input is a
// number of orders to serve, and it prints "done" after them.

using System.Diagnostics;
using System.Runtime.CompilerServices;

namespace Shop;

static class Program
{
    static void Main(string[] args)
    {
        int Number(string name, int usual) =>
            Array.IndexOf(args, name) is var at and >= 0 ? int.Parse(args[at + 1]) : usual;

        var percent = Number("--cpu", 15);
        Repeat(() =>
        {
            Pricing.BurnCpu(TimeSpan.FromMilliseconds(percent));
            Thread.Sleep(100 - percent);
        });
        Repeat(Warehouse.WaitForDelivery);
        Repeat(Warehouse.WaitForDelivery);
        Repeat(Checkout.TryToPay);
        if (args.Contains("--allocate")) Repeat(Orders.Take);
        if (args.Contains("--contend"))
        {
            Repeat(Warehouse.CountStock);
            Repeat(Warehouse.CountStock);
        }
        if (args.Contains("--starve")) Repeat(Warehouse.BlockThePool);
        var address = args.Contains("--web") ? " " + Website.Start() : "";

        Background(() =>
        {
            Thread.Sleep(TimeSpan.FromSeconds(Number("--seconds", 600)));
            Environment.Exit(0);
        });
        Console.WriteLine($"ready {Environment.ProcessId}{address}");
        if (args.Contains("--sell")) Sales.Serve();
        Console.OpenStandardInput().CopyTo(Stream.Null);
    }

    static void Repeat(Action work) => Background(() => { while (true) work(); });

    static void Background(Action work) => new Thread(() => work()) { IsBackground = true }.Start();
}

static class Pricing
{
    static ulong total = 1;

    [MethodImpl(MethodImplOptions.NoInlining)]
    public static void BurnCpu(TimeSpan time)
    {
        var began = Stopwatch.GetTimestamp();
        while (Stopwatch.GetElapsedTime(began) < time)
        {
            for (var i = 0; i < 200_000; i++) total = total * 6364136223846793005 + 1;
        }
    }
}

static class Warehouse
{
    static readonly object Stock = new();

    [MethodImpl(MethodImplOptions.NoInlining)]
    public static void WaitForDelivery() => Thread.Sleep(1000);

    [MethodImpl(MethodImplOptions.NoInlining)]
    public static void CountStock()
    {
        lock (Stock) Thread.Sleep(30);
        Thread.Sleep(5);
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    public static void BlockThePool()
    {
        var tasks = Enumerable.Range(0, Environment.ProcessorCount + 30);
        Task.WaitAll(tasks.Select(_ => Task.Run(() => Thread.Sleep(3000))));
    }
}

sealed class PaymentDeclinedException() : Exception("the card was declined");

static class Checkout
{
    [MethodImpl(MethodImplOptions.NoInlining)]
    public static void TryToPay()
    {
        try { Charge(); }
        catch (PaymentDeclinedException) { Thread.Sleep(100); }
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    public static void Charge() => throw new PaymentDeclinedException();
}

[InlineArray(128)]
struct Kilobyte { long first; }

/// Dies young.
sealed class Basket { public Kilobyte Items = new(); }

/// Leaks.
sealed class Receipt { public Kilobyte Lines = new(); }

static class Orders
{
    const int MostReceipts = 100_000;
    static readonly List<Receipt> Receipts = [];
    static Basket? latest;
    static int taken;

    public static void Take()
    {
        for (var i = 0; i < 300; i++) latest = FillBasket();
        for (var i = 0; i < 50 && Receipts.Count < MostReceipts; i++) KeepReceipt();
        // A large cache would otherwise put off the first collection for many seconds.
        if (++taken % 10 == 0) GC.Collect(1);
        Thread.Sleep(20);
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static Basket FillBasket() => new();

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void KeepReceipt() => Receipts.Add(new Receipt());
}

/// Serves /fast and /slow on loopback, and visits both. It does not visit /invoices/export.
static class Website
{
    public static WebApplication Build()
    {
        var builder = WebApplication.CreateSlimBuilder();
        builder.Logging.ClearProviders();
        builder.WebHost.UseUrls("http://127.0.0.1:0");
        return builder.Build();
    }

    public static string Start()
    {
        var site = Build();
        site.MapGet("/fast", () => "done");
        site.MapGet("/slow", () => Task.Delay(300));
        site.MapGet("/invoices/export", () => Task.Delay(1500));
        site.Start();
        var address = site.Urls.First();
        _ = Task.Run(async () =>
        {
            using var visitor = new HttpClient(new SocketsHttpHandler { UseProxy = false });
            while (true)
            {
                await visitor.GetStringAsync(address + "/fast");
                await visitor.GetStringAsync(address + "/slow");
            }
        });
        return address;
    }
}

/// Fixed work, for measuring what a collector costs. An order is one request over loopback, whose
/// answer is 50 lines of JSON. One in a hundred throws.
static class Sales
{
    record Line(string Item, int Count, decimal Price);

    public static void Serve()
    {
        var site = Website.Build();
        site.MapGet("/order/{number}", (int number) =>
        {
            try { if (number % 100 == 0) Checkout.Charge(); }
            catch (PaymentDeclinedException) { }
            return Enumerable.Range(number, 50).Select(i => new Line($"item {i}", i % 7, i / 100m));
        });
        site.Start();
        using var customer = new HttpClient(new SocketsHttpHandler { UseProxy = false });
        customer.BaseAddress = new Uri(site.Urls.First());
        while (Console.ReadLine() is { } orders)
        {
            Task.Run(async () =>
            {
                for (var number = int.Parse(orders); number > 0; number--)
                {
                    await customer.GetFromJsonAsync<Line[]>($"/order/{number}");
                }
            }).Wait();
            Console.WriteLine("done");
        }
    }
}
