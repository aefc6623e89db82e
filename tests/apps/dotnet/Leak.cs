// Leaks subscribers of a static event on request, and prints the bytes that the GC counts for them.

using System;
using System.Collections.Generic;
using System.IO;
using System.Runtime.CompilerServices;
using System.Threading;

static class Prices
{
    public static event EventHandler Changed;
}

sealed class Basket
{
    readonly byte[] items = new byte[2000];

    public Basket() => Prices.Changed += OnPriceChanged;

    void OnPriceChanged(object sender, EventArgs arguments) => items[0]++;
}

sealed record Product(int Id, string Name);

static class Program
{
    static Dictionary<int, Product> catalog;

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void LoadCatalog()
    {
        catalog = new();
        for (int id = 0; id < 50_000; id++) catalog[id] = new Product(id, new string('x', 200));
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void LeakBaskets()
    {
        for (int index = 0; index < 2000; index++) _ = new Basket();
    }

    static long MeasureGrowth(Action action)
    {
        long before = GC.GetTotalMemory(true);
        action();
        return GC.GetTotalMemory(true) - before;
    }

    static void Main(string[] arguments)
    {
        new Thread(() => { Console.In.ReadToEnd(); Environment.Exit(0); }).Start();
        Console.WriteLine($"catalog {MeasureGrowth(LoadCatalog)}");
        Console.WriteLine($"first {MeasureGrowth(LeakBaskets)}");
        Console.WriteLine("ready");
        while (!File.Exists(arguments[0])) Thread.Sleep(20);
        Console.WriteLine($"second {MeasureGrowth(LeakBaskets)}");
        Console.WriteLine("done");
    }
}
