# The sample app. It knows nothing of fleetcap.
ARG DOTNET_SDK_IMAGE=mcr.microsoft.com/dotnet/sdk:10.0
ARG DOTNET_IMAGE=mcr.microsoft.com/dotnet/aspnet:10.0

FROM ${DOTNET_SDK_IMAGE} AS build
WORKDIR /src
COPY tests/apps/shop .
RUN dotnet build -c Release -o /app --disable-build-servers

FROM ${DOTNET_IMAGE}
COPY --from=build /app /app
USER 1654
CMD ["dotnet", "/app/shop.dll", "--cpu", "5", "--seconds", "2000000"]
