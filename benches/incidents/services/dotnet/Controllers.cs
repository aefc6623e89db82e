using Microsoft.AspNetCore.Mvc;
using Orders.Accounts;
using Orders.Catalog;
using Orders.Checkout;
using Orders.Platform;

namespace Orders.Controllers;

[ApiController]
public class ProductsController(ProductService products, SearchService search, AuditLog audit) : ControllerBase
{
    [HttpGet("products/{id:int}")]
    public async Task<ActionResult<ProductView>> Get(int id)
    {
        var view = await products.GetViewAsync(id);
        audit.Append("view", id);
        return view;
    }

    [HttpGet("search")]
    public ContentResult Search([FromQuery(Name = "q")] string query) => Content(search.Search(query), "text/csv");
}

[ApiController]
public class CartsController(CheckoutService checkout, TokenValidator tokens) : ControllerBase
{
    [HttpPost("carts/{id:int}/checkout")]
    public async Task<ActionResult<Receipt>> Checkout(int id) =>
        tokens.Validate($"session-{id}") ? await checkout.PlaceOrderAsync(id) : Unauthorized();
}

[ApiController]
public class AccountsController(Wallets wallets) : ControllerBase
{
    [HttpPost("accounts/{id:int}/transfers")]
    public IActionResult Transfer(int id) => Ok(new { balance = wallets.Transfer(id, 5) });
}

[ApiController]
public class AdminController(Settings settings, RequestMetrics metrics) : ControllerBase
{
    [HttpPost("admin/settings")]
    public void ReplaceSettings() => settings.Replace(Request.Query.ToDictionary(p => p.Key, p => p.Value.ToString()));

    [HttpGet("admin/metrics")]
    public object GetMetrics() => metrics.GetSnapshot();

    [HttpPost("admin/collect")]
    public long Collect() => GC.GetTotalMemory(forceFullCollection: true);
}
