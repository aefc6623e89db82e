using Orders.Platform;

namespace Orders.Accounts;

public class Wallets(Settings settings)
{
    readonly Dictionary<int, long> balances = [];
    readonly List<(int AccountId, long Amount)> journal = [];

    public long Transfer(int accountId, long amount)
    {
        lock (balances)
        {
            balances[accountId] = balances.GetValueOrDefault(accountId) + amount;
            lock (journal) journal.Add((accountId, amount));
            return balances[accountId];
        }
    }

    public void Reconcile()
    {
        lock (journal)
        {
            if (settings.GetInt("settlement_window_ms") is > 0 and var window)
            {
                Thread.Sleep(window);
                lock (balances) journal.ForEach(entry => balances.Remove(entry.AccountId));
            }
            journal.Clear();
        }
    }
}
