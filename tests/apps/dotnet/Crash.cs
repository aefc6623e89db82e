// Crashes in the way that the first argument names, once the file `trigger` exists.

using System;
using System.IO;
using System.Threading;
using System.Threading.Tasks;

static class Crash
{
    static void Main(string[] arguments)
    {
        Console.WriteLine("ready");
        while (!File.Exists("trigger")) Thread.Sleep(10);
        Console.Error.WriteLine("log line with hunter2");
        switch (arguments[0])
        {
            case "throw":
                ThreadPool.QueueUserWorkItem(_ => PostInvoice<int>());
                break;
            case "wrap":
                Task.Run(PostInvoice<int>).Wait();
                break;
            case "overflow":
                Recurse(0);
                break;
            case "fail-fast":
                Environment.FailFast("the invoice is corrupt");
                break;
        }
        Thread.Sleep(Timeout.Infinite);
    }

    static void PostInvoice<T>() => throw new InvalidOperationException("the invoice is closed");

    static int Recurse(int depth) => Recurse(depth + 1) + 1;
}
