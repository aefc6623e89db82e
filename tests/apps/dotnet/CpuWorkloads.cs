// Runs CPU-bound methods beside blocked threads, and measures each method's thread CPU time.
// Usage: CpuWorkloads [IDLE_THREAD_COUNT]
//
// The file `request-N` in the working directory names the Nth workload and its seconds or count, as
// in "mixed 3". The app then prints "cpu METHOD NANOSECONDS" for each method, and "done N". The workload
// "loop" runs until the app exits, and keeps its iteration count in the file `iterations`. The app
// exits when stdin closes.

using System;
using System.Collections.Concurrent;
using System.Collections.Generic;
using System.Diagnostics;
using System.IO;
using System.IO.Compression;
using System.IO.MemoryMappedFiles;
using System.Linq;
using System.Reflection.Emit;
using System.Runtime.CompilerServices;
using System.Runtime.InteropServices;
using System.Security.Cryptography;
using System.Threading;

static class CpuWorkloads
{
    const int ThreadCpuClock = 3;
    static readonly ConcurrentDictionary<string, long> Nanoseconds = new();
    static readonly object HeldLock = new();
    static readonly byte[] Input = new byte[200_000];
    static readonly Action[] Methods = [SumInLoop, CompressWithZlib, HashWithOpenSsl, CallStraightLine];
    static readonly List<Action> CompiledMethods = [];
    static readonly Dictionary<int, Order> Orders = [];
    static double checksum;

    record Order(string Customer, object[] Lines, Order Previous);

    [DllImport("libc")]
    static extern int clock_gettime(int clock, long[] time);

    [DllImport("libc")]
    static extern int poll(nint descriptors, nuint count, int timeout);

    static void Main(string[] arguments)
    {
        var random = new Random(1);
        for (var index = 0; index < Input.Length; index++) Input[index] = (byte)random.Next(16);
        Monitor.Enter(HeldLock);
        Action[] blockers = [BlockInPoll, BlockOnLock, () => Thread.Sleep(Timeout.Infinite)];
        var idleThreadCount = arguments.Length > 0 ? int.Parse(arguments[0]) : blockers.Length;
        for (var index = 0; index < idleThreadCount; index++) StartThread(blockers[Math.Min(index, 2)]);
        StartThread(() => { Console.In.ReadToEnd(); Environment.Exit(0); });
        Array.ForEach(Methods, Measure);
        Console.WriteLine("ready");
        for (var index = 1; ; index++)
        {
            string[] words;
            while (!File.Exists($"request-{index}") || (words = File.ReadAllText($"request-{index}").Split(' ')).Length < 2)
                Thread.Sleep(20);
            Nanoseconds.Clear();
            StartThread(() => RunWorkload(words[0], double.Parse(words[1]))).Join();
            foreach (var (name, value) in Nanoseconds) Console.WriteLine($"cpu {name} {value}");
            Console.WriteLine($"done {index}");
        }
    }

    static void RunWorkload(string name, double amount)
    {
        var totalNanoseconds = amount * 1e9;
        bool IsFinished() => Nanoseconds.Values.Sum() >= totalNanoseconds;
        var random = new Random(2);
        switch (name)
        {
            // One thread alternates between the methods, in an order that no sampling rate matches.
            case "mixed":
                while (!IsFinished()) Measure(Methods[random.Next(Methods.Length)]);
                break;
            case "separate":
                // On a busy machine, a thread is preempted when it reads its CPU clock, and wall-clock samples
                // accumulate there. So the clock is read only once for many calls.
                var threads = Methods.Select(method => StartThread(() => { while (!IsFinished()) MeasureCalls(method, 20); }));
                threads.ToList().ForEach(thread => thread.Join());
                break;
            case "short-threads":
                while (!IsFinished())
                {
                    if (random.Next(2) == 0) Measure(SumInLoop);
                    else StartThread(() => Measure(RunInShortThread)).Join();
                }
                break;
            case "loop":
                var counter = MemoryMappedFile.CreateFromFile("iterations", FileMode.Create, null, 8).CreateViewAccessor();
                for (var count = 1L; ; count++)
                {
                    SumInLoop();
                    counter.Write(0, count);
                }
            case "compile":
                while (CompiledMethods.Count < amount) CompileMethod();
                break;
            // Each order is four objects, and refers to a random earlier order.
            case "retain":
                for (var id = 0; id < amount / 4; id++)
                    Orders[id] = new Order($"customer {id}", [new object()], Orders.GetValueOrDefault(random.Next(id)));
                break;
            // Records the longest delay of a thread that compiles methods, and of one that collects.
            case "probe":
                var probes = new Action[] { CompileMethod, CollectGarbage };
                probes.Select(probe => StartThread(() => RecordLongestCall(probe, totalNanoseconds))).ToList()
                    .ForEach(thread => thread.Join());
                break;
            default:
                throw new ArgumentException($"unknown workload {name}");
        }
    }

    static void RecordLongestCall(Action method, double totalNanoseconds)
    {
        for (var total = Stopwatch.StartNew(); total.Elapsed.TotalNanoseconds < totalNanoseconds; Thread.Sleep(5))
        {
            var call = Stopwatch.StartNew();
            method();
            var elapsed = (long)call.Elapsed.TotalNanoseconds;
            Nanoseconds.AddOrUpdate(method.Method.Name, elapsed, (_, longest) => Math.Max(longest, elapsed));
        }
    }

    static void CompileMethod()
    {
        var method = new DynamicMethod($"Method{CompiledMethods.Count}", null, null);
        method.GetILGenerator().Emit(OpCodes.Ret);
        CompiledMethods.Add(method.CreateDelegate<Action>());
        CompiledMethods[^1]();
    }

    static void CollectGarbage() => GC.Collect(0);

    static Thread StartThread(Action action)
    {
        var thread = new Thread(() => action());
        thread.Start();
        return thread;
    }

    static void Measure(Action method) => MeasureCalls(method, 1);

    static void MeasureCalls(Action method, int callCount)
    {
        var start = ReadThreadCpuTime();
        for (var index = 0; index < callCount; index++) method();
        var elapsed = ReadThreadCpuTime() - start;
        Nanoseconds.AddOrUpdate(method.Method.Name, elapsed, (_, total) => total + elapsed);
    }

    static long ReadThreadCpuTime()
    {
        var time = new long[2];
        clock_gettime(ThreadCpuClock, time);
        return time[0] * 1_000_000_000 + time[1];
    }

    // Each method ends with a store, so that a tail call does not remove its frame.
    [MethodImpl(MethodImplOptions.NoInlining)]
    static void SumInLoop()
    {
        var value = 1.0;
        for (var index = 0; index < 2_000_000; index++) value = value * 0.999 + index;
        checksum = value;
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void RunInShortThread()
    {
        var value = 1.0;
        for (var index = 0; index < 1_500_000; index++) value = value * 0.998 + index;
        checksum = value;
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void CompressWithZlib()
    {
        using (var stream = new DeflateStream(Stream.Null, CompressionLevel.Optimal)) stream.Write(Input);
        checksum++;
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void HashWithOpenSsl() =>
        checksum = Rfc2898DeriveBytes.Pbkdf2("password", Input[..16], 8000, HashAlgorithmName.SHA256, 32)[0];

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void CallStraightLine()
    {
        var value = 2.0;
        for (var index = 0; index < 20_000; index++) value = ComputeStraightLine(value);
        checksum = value;
    }

    // It has no loop and no call, so the runtime cannot suspend a thread in it.
    [MethodImpl(MethodImplOptions.NoInlining)]
    static double ComputeStraightLine(double x)
    {
        x = 1 + 2 / (1 + 3 / (1 + 4 / (1 + 5 / (1 + 6 / (1 + 7 / (1 + 8 / (1 + 9 / x)))))));
        x = 2 + 2 / (2 + 3 / (2 + 4 / (2 + 5 / (2 + 6 / (2 + 7 / (2 + 8 / (2 + 9 / x)))))));
        x = 3 + 2 / (3 + 3 / (3 + 4 / (3 + 5 / (3 + 6 / (3 + 7 / (3 + 8 / (3 + 9 / x)))))));
        return 4 + 2 / (4 + 3 / (4 + 4 / (4 + 5 / (4 + 6 / (4 + 7 / (4 + 8 / (4 + 9 / x)))))));
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void BlockInPoll()
    {
        while (true) poll(0, 0, -1);
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void BlockOnLock()
    {
        lock (HeldLock) checksum++;
    }
}
